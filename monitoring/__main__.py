"""Writes the generated dashboards and the reference of the metrics into the repository."""

from monitoring.files import generated

for path, text in generated().items():
    path.write_text(text)
