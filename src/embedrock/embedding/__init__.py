"""Tables, the features that read them, and the engine that owns both."""
