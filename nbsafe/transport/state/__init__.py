"""What a forked worker would inherit besides objects: settings, and what cells did to imported code."""
