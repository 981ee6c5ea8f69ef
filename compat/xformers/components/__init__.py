"""The parts of xFormers' model components that the drop-in has."""
