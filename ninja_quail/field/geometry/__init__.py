"""GIS geometry for field data.

projection : coordinate reference systems, geodesics, and the local projection that the filter uses
domain : the polygons of `--area`, as the prior of a fix or the walls of a track
"""
