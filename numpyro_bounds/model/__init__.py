"""A NumPyro model on its data: tracing it to a graph, and rerunning it."""
