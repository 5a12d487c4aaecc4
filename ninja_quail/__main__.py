"""`python -m ninja_quail` is the `ninja-quail` command."""

from .cli import run_command

if __name__ == "__main__":
    run_command()
