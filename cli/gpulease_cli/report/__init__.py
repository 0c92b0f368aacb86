"""`report`: what is wasted now (`waste`), and what was used before (`history`, read by `prometheus`)."""
