"""Settings models and the settings file loader."""
