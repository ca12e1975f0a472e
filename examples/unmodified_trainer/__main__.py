from unmodified_trainer.loop import Trainer

trainer = Trainer()
for _ in range(2):
    print(f"mean score {trainer.step()}")
