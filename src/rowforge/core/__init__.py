"""The graph, rowforge's few operators, the row analysis, the accuracy check and errors."""
