"""Reading runs and acting on them: all that a front end may call."""
