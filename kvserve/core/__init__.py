"""Units, names and the records that cross packages."""
