"""FastDeploy with no model, and with the quirks that its source shows."""
