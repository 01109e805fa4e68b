"""Exports trained models with real inputs, on which a lower precision is judged."""

from harness.models.trained import main

if __name__ == "__main__":
    main()
