"""Step functions: their graph, its gradient and its division into stages. It knows no backend."""
