"""Takes over the builds of a setup.py that uses torch's BuildExtension."""
