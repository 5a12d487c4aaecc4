"""The statistical models of `locate` and `track`, and the summary of their posteriors.

noise : the measurement model, RSSI path loss, and averaging of repeated measurements
search_area : the support of the uniform prior, and its grid
motion : estimation of a switching random walk from a Gaussian-sum likelihood
calibration : noise parameters from trials, and conformal scaling of the 95% regions
estimate : point estimate, covariance, region and status of a posterior
"""
