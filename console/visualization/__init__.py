"""Geometry for the console's SVG charts, graphs and trace waterfall."""
