"""`ui`: who may read the page (`access`), what it is sent (`pages`), its routes (`server`), and itself (`static`)."""
