"""A DE-GP with inducing points as a BoTorch model, to set beside `DEGPModel`."""

import math

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean

import gpytorch_degp as degp

POINTS, BATCH_SIZE = 128, 128


class InducingSurrogate(Model):
    """`DEGPModel`'s members, trained by `fit` for as many steps. The inputs are in the unit cube."""

    num_outputs = 1

    def __init__(self, X, Y, bounds, steps):
        super().__init__()
        self.center, self.scale = Y.mean(), Y.std()
        members = degp.MLPEnsemble(X.shape[1], (48, 48), 1, num_members=24, activation=torch.nn.SiLU)
        kernel = ScaleKernel(MaternKernel(ard_num_dims=X.shape[1]))
        self.gp = degp.DeepEnsembleGP(members, kernel, mean_module=ConstantMean(), inducing_points=POINTS)
        self.likelihood = GaussianLikelihood()
        data = self._standard(X).float(), ((Y[:, 0] - self.center) / self.scale).float()
        sizes = {"epochs": math.ceil(steps / math.ceil(len(X) / BATCH_SIZE)), "batch_size": BATCH_SIZE}
        degp.fit(self.gp, self.likelihood, data, **sizes, lr=0.03, familiarity=False, progress=False)
        self.double().requires_grad_(False)

    @staticmethod
    def _standard(X):
        return (X - 0.5) * 12**0.5

    def posterior(self, X, output_indices=None, observation_noise=False, posterior_transform=None):
        q = self.gp.variational_strategy.joint_distribution(self._standard(X))
        q = self.likelihood(q) if observation_noise else q
        covariance = q.lazy_covariance_matrix * self.scale**2
        return GPyTorchPosterior(MultivariateNormal(self.center + self.scale * q.mean, covariance))
