"""The CPU that cnnreg itself takes, around a device that takes no time."""
