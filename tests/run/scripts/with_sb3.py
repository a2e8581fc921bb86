import wandb
from stable_baselines3 import PPO
from wandb.integration.sb3 import WandbCallback

run = wandb.init(project="rl", config={"policy": "MlpPolicy"}, sync_tensorboard=True, save_code=True)
model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, tensorboard_log="board")
model.learn(192, callback=WandbCallback(model_save_path="models"))
model.learn(128, callback=WandbCallback(model_save_path="models"), reset_num_timesteps=False)
run.finish()
