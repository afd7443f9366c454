"""The built-in modes and the masked tensor subclass. A request chooses a mode by name, and never sends its code."""
