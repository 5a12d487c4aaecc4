"""The bundled scenarios and lessons. Each is also a script that runs by itself."""
