"""What the user wants: the profile's schema and its loading."""
