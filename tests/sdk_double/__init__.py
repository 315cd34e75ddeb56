"""A strict double of the Neuron SDK, its runtime, its tools and a host with chips.

It is no SDK and no chip. It accepts only the calls that AWS's pages give, fails as they describe,
and gets its values from our simulator, so it tests our side of each call and nothing about theirs.

`host.py` is the pretended machine, `compiler.py` stands for `nki`, `runtime.py` for `nrtpy`, and
`tools.py` for the programs. `site/` puts them under the real names; `install.py` switches them on.
"""
