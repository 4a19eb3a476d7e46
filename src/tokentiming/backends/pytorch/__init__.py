"""Back ends that run transformers' modules. This package is imported lazily."""
