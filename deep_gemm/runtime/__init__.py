"""What lies between an operation and the launcher: devices, settings, plans and their memory."""
