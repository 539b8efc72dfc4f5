"""The bundled model attributes, such as `@gpt` and `@clip`. Each is a plugin, found by its entry point."""
