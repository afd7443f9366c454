"""The modes and the tensor subclasses. A request names a mode; it never sends one."""
