"""Recording a model as a graph, to capture it or to write it to a file."""
