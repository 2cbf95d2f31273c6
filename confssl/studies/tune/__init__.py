"""The tune study: how few measurements does it take to find a good configuration?"""
