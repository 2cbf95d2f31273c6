"""How well can a job's resource demand be predicted, and with which tree?"""
