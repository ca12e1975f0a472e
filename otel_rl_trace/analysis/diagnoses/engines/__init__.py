"""What an engine's own figures say of slow generation."""
