"""A rank's side of an incident: quarantine, the requests that it served, and repair."""
