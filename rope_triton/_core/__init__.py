"""What every layer needs: the definition of a call, its checks, and what torch is doing."""
