# The quick checks of `nox -s lint`, with the same tools.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff]
        types_or: [python, markdown]
      - id: layers
        name: layers
        entry: env PYTHONPATH=src lint-imports --no-cache
        language: python
        additional_dependencies: [import-linter]
        files: ^(src/|pyproject\.toml)
        pass_filenames: false
