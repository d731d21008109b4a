"""What a compiled model needs when it is called, saved or loaded, on any device."""
