"""What each family of operators does to shapes. Nothing here knows a framework's names."""
