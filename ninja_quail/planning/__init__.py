"""Active sensing: mutual information, sensor placement and path planning."""
