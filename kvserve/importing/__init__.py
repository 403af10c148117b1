"""Commands and manifests as profiles. Nothing that is read here is ever run."""
