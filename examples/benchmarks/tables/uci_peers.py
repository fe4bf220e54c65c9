"""What people use today on tables, behind the interface of `DEGPRegressor`."""

import gpytorch
import numpy as np
import scipy.stats
import torch
from ngboost import NGBRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor


class NormalPeer:
    """Standardises the data, and scores the normal predictions of a subclass."""

    def __init__(self, random_state: int, effort: float = 1.0) -> None:
        self.random_state, self.effort = random_state, effort

    def fit(self, x, y):
        self.inputs, self.center, self.scale = StandardScaler().fit(x), y.mean(), y.std()
        torch.manual_seed(self.random_state)
        self._fit(self.inputs.transform(x), (y - self.center) / self.scale)
        return self

    def _normal(self, x):
        mean, std = self._predict(self.inputs.transform(x))
        return scipy.stats.norm(self.center + self.scale * mean, self.scale * std)

    def predict(self, x):
        return self._normal(x).mean()

    def predict_interval(self, x, level):
        return np.stack(self._normal(x).interval(level), -1)

    def log_predictive_density(self, x, y):
        return self._normal(x).logpdf(y)


class NGBoost(NormalPeer):
    """Chooses the number of trees on a fifth of the training rows, then refits on all if they are few."""

    def _boost(self, rounds, **options):
        tree = DecisionTreeRegressor(max_depth=4, random_state=self.random_state)
        return NGBRegressor(Base=tree, n_estimators=rounds, verbose=False, random_state=self.random_state, **options)

    def _fit(self, x, y):
        order = np.random.default_rng(self.random_state).permutation(len(x))
        held_out, rest = order[: len(x) // 5], order[len(x) // 5 :]
        few = len(x) < 5000
        options = {"learning_rate": 0.02} if few else {"learning_rate": 0.1, "minibatch_frac": 4000 / len(x)}
        self.model = self._boost(max(2, int(1000 * self.effort)), **options)
        self.model.fit(x[rest], y[rest], X_val=x[held_out], Y_val=y[held_out], early_stopping_rounds=50)
        self.rounds = self.model.best_val_loss_itr + 1
        if few:
            self.model = self._boost(self.rounds, **options).fit(x, y)

    def _predict(self, x):
        normal = self.model.pred_dist(x, max_iter=self.rounds)
        return normal.params["loc"], normal.params["scale"]


class _Prior:
    def build(self, num_features):
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=num_features))
        self.covar_module.base_kernel.lengthscale = num_features**0.5

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class _ExactGP(_Prior, gpytorch.models.ExactGP):
    pass


class _SVGP(_Prior, gpytorch.models.ApproximateGP):
    pass


class GaussianProcess(NormalPeer):
    """Matérn-5/2 with a lengthscale for each feature: exact up to 2,000 rows, SVGP with 256 points above."""

    def _fit(self, x, y):
        x, y = torch.tensor(x), torch.tensor(y)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=gpytorch.constraints.GreaterThan(1e-6)
        )
        self.likelihood.noise = 0.05
        if exact := len(x) <= 2000:
            self.model = _ExactGP(x, y, self.likelihood)
            mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self.model)
        else:
            q = gpytorch.variational.CholeskyVariationalDistribution(256)
            self.model = _SVGP(None)
            points = x[torch.randperm(len(x))[:256]]
            self.model.variational_strategy = gpytorch.variational.VariationalStrategy(self.model, points, q)
            mll = gpytorch.mlls.VariationalELBO(self.likelihood, self.model, num_data=len(x))
        self.model.build(x.shape[1])
        mll.double()
        steps = max(2, int((50 if exact else 1000) * self.effort))
        optimizer = torch.optim.Adam(mll.parameters(), 0.3 if exact else 0.05, betas=(0.8, 0.9 if exact else 0.99))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        with gpytorch.settings.fast_computations(False, False, False):
            for _ in range(steps):
                rows = slice(None) if exact else torch.randint(len(x), (256,))
                optimizer.zero_grad()
                (-mll(self.model(x[rows]), y[rows])).backward()
                optimizer.step()
                schedule.step()
        mll.eval()

    @torch.no_grad()
    def _predict(self, x):
        with gpytorch.settings.fast_computations(False, False, False):
            parts = [self.likelihood(self.model(rows)) for rows in torch.tensor(x).split(512)]
            return torch.cat([p.mean for p in parts]).numpy(), torch.cat([p.stddev for p in parts]).numpy()
