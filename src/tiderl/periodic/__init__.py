"""Periodic policies for hidden state (Sinha, Geist and Mahajan 2024), and the results of `plan` and `learn`."""
