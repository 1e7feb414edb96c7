"""What each hardware instruction means, as a test on loops. Primitives and the emitter both ask here."""
