<?xml version="1.0" encoding="UTF-8"?>
<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="label" for="node" attr.name="label" attr.type="string"/>
<key id="mode" for="node" attr.name="mode" attr.type="string"/>
<key id="index" for="node" attr.name="index" attr.type="int"/>
<key id="r" for="edge" attr.name="partial_correlation" attr.type="double"/>
<key id="weight" for="edge" attr.name="weight" attr.type="double"/>
<graph edgedefault="undirected">
{%- for node in nodes %}
<node id="{{ node.id }}"><data key="label">{{ node.label }}</data><data key="mode">{{ node.mode }}</data><data key="index">{{ node.index }}</data></node>
{%- endfor %}
{%- for (i, j, value) in edges %}
<edge source="{{ nodes[*i].id }}" target="{{ nodes[*j].id }}"><data key="r">{{ value }}</data><data key="weight">{{ value.abs() }}</data></edge>
{%- endfor %}
</graph>
</graphml>
