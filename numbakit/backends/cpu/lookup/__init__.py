"""Indexed copies and adds: gather, its gradient and scatter-add."""
