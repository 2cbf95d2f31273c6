"""With few measured configurations, which model predicts best, and do pseudo-labels help?"""
