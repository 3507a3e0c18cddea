"""The HTTP adapter: cnnreg's own calls, Open Inference's REST form and the console, in each front end."""
