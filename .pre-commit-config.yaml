# The hooks run the tools in .venv, so that requirements/dev.txt is the only place that pins their versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(hf_paged|benchmarks)/.*\.py$
        pass_filenames: false
