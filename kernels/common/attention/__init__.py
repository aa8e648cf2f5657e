"""The parts of attention that do not depend on an architecture's mainloop."""
