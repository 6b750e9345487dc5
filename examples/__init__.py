"""Scripts to run as they are. This file keeps any installed package named `examples` from hiding them."""
