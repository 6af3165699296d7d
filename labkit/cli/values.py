from labkit.config.from_text import pairs as pairs
