"""A Keras model that learns which genres each user likes. KERAS_BACKEND chooses the back end."""

import keras
import numpy as np

import embedrock as er
import embedrock.keras

adagrad = er.optimizers.Adagrad(learning_rate=0.5, initial_accumulator_value=1e-6)
users = er.TableConfig("users", vocabulary_size=500, dim=8, optimizer=adagrad)
genres = er.TableConfig("genres", vocabulary_size=20, dim=8, optimizer=adagrad)

inputs = {"user": keras.Input((), dtype="int32"), "genres": keras.Input((2,), dtype="int32")}
found = embedrock.keras.Embedding({"user": er.FeatureConfig(users), "genres": er.FeatureConfig(genres)})(inputs)
model = keras.Model(inputs, keras.layers.Dense(1)(found["user"] * found["genres"]))
model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))

rng = np.random.default_rng(0)
tastes = rng.standard_normal((500, 2)) @ rng.standard_normal((2, 20))
x = {"user": rng.integers(500, size=20_000), "genres": rng.integers(20, size=(20_000, 2))}
clicks = (tastes[x["user"][:, None], x["genres"]].sum(1) > 0).astype(np.float32)
for epoch, loss in enumerate(model.fit(x, clicks, batch_size=512, epochs=5, verbose=0).history["loss"]):
    print(f"epoch {epoch}: loss {loss:.3f}")
