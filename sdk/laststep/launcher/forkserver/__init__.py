"""What runs inside the template: with the command's own Python, not the launcher's."""
