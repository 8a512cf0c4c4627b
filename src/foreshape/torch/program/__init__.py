"""What `exported` and `archive` share: from the steps of an exported program to the light graph."""
