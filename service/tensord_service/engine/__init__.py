"""The engine, which plans a program, admits it, interprets it and commits its effects. Start with `pipeline.py`."""
